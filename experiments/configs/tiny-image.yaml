# An Image GPT for a CPU: today's decoder on images of 16 × 16 pixels.
task: image
data: {image_size: 16, max_vocabulary: 64}
model:
  d_model: 128  # A probe has as many features. With 64 it is no better than the pixels.
  n_heads: 4
  positions: rotary
  norm_type: rms
  activation: swiglu
  bias: false
  qk_norm: true
  scale_embedding: false
  init_std: 0.04
train:
  steps: 1000
  batch_size: 4
  optimizer: muon
  lr: 0.02
  muon_lr: 0.015
  muon_momentum: 0.9
  warmup: 20
profile: {batch_size: 4}
search:
  blocks: s w[size=18] t[stride=16] c c[kernel=18] f i
  steps_factor: 0.6
  race: {entrants: 6, shortlist: 24, first_round: 0.2, rule_made: false, prior: blocks}
