"""Read CSV, Parquet, Excel, IDX and NumPy files, gzipped or not, and turn tables into a net's inputs."""

from netbuilder.data.arrays import read_array, read_idx, read_npy, read_npz
from netbuilder.data.csv_reader import read_csv
from netbuilder.data.csv_writer import write_csv
from netbuilder.data.embedding import embed_columns
from netbuilder.data.encoding import TableEncoding
from netbuilder.data.fashion_mnist import FASHION_MNIST_CLASSES, load_fashion_mnist
from netbuilder.data.formats import read_table
from netbuilder.data.table import Table

__all__ = [
    "FASHION_MNIST_CLASSES",
    "Table",
    "TableEncoding",
    "embed_columns",
    "load_fashion_mnist",
    "read_array",
    "read_csv",
    "read_idx",
    "read_npy",
    "read_npz",
    "read_table",
    "write_csv",
]
