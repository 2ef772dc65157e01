# A translator for some 30,000 pairs of sentences, trained on a CPU. Its baseline is (sf)x3|(sxf)x3.
task: translate
data: {tokenizer: bpe, max_vocabulary: 4096}
model:
  d_model: 128
  n_heads: 4
  d_inner: 256
  norm_type: rms
  bias: false
  qk_norm: true
  scale_embedding: false
  init_std: 0.04
train:
  steps: 2000
  batch_size: 96
  segment: 128
  optimizer: muon
  lr: 0.01
  muon_lr: 0.01
  muon_momentum: 0.9
  weight_decay: 0.05
  warmup: 50
  hold: 0.3
  label_smoothing: 0.1
eval: {batch_size: 64}
profile: {batch_size: 1}
search:
  slots: 21
  blocks: sf|sxfi
  steps_factor: 0.4
  race: {entrants: 4, shortlist: 24}
