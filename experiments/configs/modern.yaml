# Today's decoder and recipe, at tiny's sizes and steps.
model:
  norm_type: rms
  activation: swiglu
  bias: false
  scale_embedding: false
  qk_norm: true
train:
  optimizer: muon
  muon_lr: 0.02
  muon_momentum: 0.9
