version: 1
data: {type: csv, path: ../shops.csv, target: kind}
model:
  layers:
    fc1:
      type: fc
      dim_out: 8
      regularizer:
        WEIGHT: {type: L1Norm, reg_lambda: 0.0025}
    relu1: {type: relu}
    fc2: {type: fc, dim_out: 8}
    relu2: {type: relu}
    output: {type: fc, dim_out: 3}
train:
  epochs: 3
  batch_size: 32
  optimizer: {type: AdamWOptimizer, lr: 0.005, weight_decay: 0.05}
  average: 0.99
  callbacks:
    early_stopping: {type: EarlyStopping, patience: 200}
  seed: 1
