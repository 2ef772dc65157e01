# `modern` at 125M weights for (sf)x16, on 2.6B tokens, for one GPU. Its rates are not tuned.
preset: modern
data: {tokenizer: bpe, max_vocabulary: 32768}
model: {vocabulary: 32768, d_model: 768, n_heads: 12, kv_heads: 4, init_std: 0.02}
train:
  steps: 10000
  batch_size: 256
  accumulation: 16
  segment: 1024
  precision: bfloat16
  lr: 0.003
  muon_lr: 0.01
  muon_momentum: 0.95
  warmup: 200
eval: {batch_size: 8}
profile: {batch_size: 8}
search: {slots: 32}
