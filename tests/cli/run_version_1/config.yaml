version: 1
data: {type: csv, path: ../pets.csv, target: Kind}
model:
  layers:
    fc1: {type: fc, dim_out: 8}
    relu1: {type: relu}
    fc2: {type: fc, dim_out: $(auto.outputs)}
train:
  epochs: 3
  batch_size: 32
  seed: 1
  optimizer: {type: AdamOptimizer, alpha: 0.03}
