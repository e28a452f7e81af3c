# Every kind of statement in version 1. All later releases must build from it what test_building.py builds by hand.
version: 1
vars:
  channels: 4
  rate: 1e-2
  cosine: &cosine {policy: warmupCosine, num_iter: 2, max_iter: $(auto.total_steps)}
data: {type: arrays, path: images.npz, validation: 0}
model:
  name: small
  modules:
    unit:
      arguments: {channels: null, kernel: 3, pad: $(kernel // 2)}
      layers:
        conv: {type: conv, dim_out: $(channels), kernel: $(kernel), pad: $(pad), no_bias: true}
        norm: {type: spatial_bn}
        relu: relu
      regularizer:
        WEIGHT: {type: L2Norm, reg_lambda: 1e-3}
        NORM: null
  layers:
    scaled: {type: Scale, scale: $(1 / 4)}
    first: {type: unit, channels: $(vars.channels)}
    second: {type: unit, channels: $(vars.channels), kernel: 1, repeat: 2}
    joined: {type: concat, from: [first, second]}
    pool: {type: max_pool, kernel: 2, stride: 2}
    drop: {type: dropout, ratio: 0.25}
    logits:
      type: fc
      dim_out: $(auto.outputs)
      bias_init: {type: ConstantFill, value: 1}
      optimizer: {WEIGHT: {type: SgdOptimizer, base_learning_rate: $(vars.rate), momentum: 0.9}}
      overrider:
        WEIGHT:
          quantize: {type: FixedPointQuantizer, width: 6, point: 1}
          prune: {type: MagnitudePruner, density: 0.5, _priority: 100}
  initializer: {WEIGHT: MSRAFill}
  optimizer:
    WEIGHT: {<<: *cosine, type: AdamWOptimizer, lr: $(vars.rate)}
  overrider:
    ACTIVATION: [{type: FixedPointQuantizer, width: 12, point: 5}]
train:
  epochs: 2
  batch_size: 8
  seed: 7
  max_gradient_norm: 2
  optimizer: {type: AdagradOptimizer, alpha: 0.05}
  callbacks:
    masks: {type: UpdateOverriders, every_steps: 2}
