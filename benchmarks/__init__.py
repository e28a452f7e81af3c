"""Time netbuilder beside its peers: `python -m benchmarks --help`.

`layers`, `workloads`, `worker` and `engines` also run in real Caffe2's interpreter, so they keep to Python 3.9.
"""
