# Names no data set, so the stand-in trainer makes one up. TAO needs dataset.train_data_sources and val_data_sources.
train:
  num_epochs: 6
  optim:
    lr: 2e-4
dataset:
  num_classes: 4
  batch_size: 8
model:
  backbone: fan_small
