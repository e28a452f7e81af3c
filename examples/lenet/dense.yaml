# LeNet on Fashion-MNIST, which small.yaml and fast.yaml compress:
#   netbuilder train examples/lenet/dense.yaml --out dense
version: 1

data:
  type: fashion_mnist
  validation: 6000  # taken from the training rows; the test rows are for `netbuilder eval` alone

model:
  layers:
    scaled: {type: Scale, scale: $(1 / 255)}
    conv1: {type: conv, dim_out: 20, kernel: 5}
    pool1: {type: max_pool, kernel: 2, stride: 2}
    relu1: {type: relu}
    conv2: {type: conv, dim_out: 50, kernel: 5}
    pool2: {type: max_pool, kernel: 2, stride: 2}
    relu2: {type: relu}
    fc3: {type: fc, dim_out: 500}
    relu3: {type: relu}
    logits: {type: fc, dim_out: 10}

train:
  epochs: 8
  batch_size: 64
  seed: 0
  optimizer: {type: AdamOptimizer, alpha: 2e-3, policy: warmupCosine, num_iter: 100, max_iter: $(auto.total_steps)}
