# Remove whole filters, and fine-tune the rest:
#   netbuilder train dense examples/lenet/fast.yaml --out fast
#   netbuilder export fast
version: 1

model:
  layers:
    conv1: {overrider: {WEIGHT: {type: FilterPruner, density: 0.4}}}
    conv2: {overrider: {WEIGHT: {type: FilterPruner, density: 0.64}}}
    fc3: {overrider: {WEIGHT: {type: FilterPruner, density: 0.32}}}

train:
  epochs: 5
  optimizer: {alpha: 1.5e-3}
  callbacks:
    prune: {type: UpdateOverriders, every_epochs: 1, start: 0, stop: 0}  # once, before the first step
