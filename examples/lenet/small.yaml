# Search for the sparsest and narrowest weights that keep the validation accuracy:
#   netbuilder search dense examples/lenet/small.yaml --out small
#   netbuilder export small
version: 1

model:
  overrider:
    WEIGHT:
      prune: {type: MagnitudePruner, density: 1, _priority: 100}
      quantize: {type: DynamicFixedPointQuantizer, width: 6, overflow_rate: 5e-4, _priority: 0}

train:
  # A constant rate, since nobody knows how many trials will come. The average takes out its noise.
  optimizer: {type: AdamWOptimizer, lr: 5e-4, weight_decay: 0}
  average: 0.995

search:
  tolerance: 0.005
  targets:
    fc3: {setting: density, only: fc3_w, from: 0.14, to: 0.04, step: -0.04, min_step: 0.02}
    rest: {setting: density, only: [conv2_w, logits_w], from: 0.6, to: 0.4, step: -0.2, min_step: 0.2}
    widths: {setting: width, only: [conv2_w, fc3_w], to: 4, step: -2, min_step: 1}
