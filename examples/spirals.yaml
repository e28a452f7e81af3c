# Tell three spiral arms apart with a small residual net:
#   netbuilder train examples/spirals.yaml --out spirals
version: 1

vars:
  width: 32

data:
  type: csv
  path: spirals.csv  # 300 made-up points
  target: arm
  validation: 0.2

model:
  modules:
    residual:
      arguments: {width: null}
      layers:
        wide: {type: fc, dim_out: $(2 * width)}
        relu: {type: relu}
        narrow: {type: fc, dim_out: $(width)}
        sum: {type: sum, from: [input, narrow]}
  layers:
    stem: {type: fc, dim_out: $(vars.width)}
    block: {type: residual, width: $(vars.width), repeat: 2}
    logits: {type: fc, dim_out: $(auto.outputs)}
  optimizer:
    WEIGHT: {type: AdamWOptimizer, lr: 1e-2, policy: warmupCosine, num_iter: 20, max_iter: $(auto.total_steps)}
    BIAS: {type: SgdOptimizer, base_learning_rate: 0.01, momentum: 0.9}

train:
  epochs: 60
  batch_size: 32
  seed: 0
