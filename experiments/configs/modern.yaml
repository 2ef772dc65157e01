# Today's decoder and recipe, at tiny's sizes and steps. The rates are tuned on (sf)x6.
model:
  norm_type: rms
  activation: swiglu
  bias: false
  scale_embedding: false
  qk_norm: true
  init_std: 0.04
train:
  optimizer: muon
  lr: 0.02
  muon_lr: 0.015
  muon_momentum: 0.9
  warmup: 20
