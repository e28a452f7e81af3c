"""Caffe2's model files: pairs of nets in `.pb` or `.pbtxt` files, and predictors in a database."""

from netbuilder.predictor.finetuning import load_model
from netbuilder.predictor.net_files import read_net, write_net

__all__ = ["load_model", "read_net", "write_net"]
