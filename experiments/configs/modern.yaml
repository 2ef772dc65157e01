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
search:
  blocks: s s[heads=1] s[kv_heads=1] r c f f[scale=0.5] f[scale=2] i
  widths: [0.75x, 1x, 1.5x]
  width_round: 0.12
  nested: true
  default_budget: 0.5blocks
  steps_budget: 0.5
  finish: 1
  held_out: 0.1
  # A matrix's gradient changes with the path, so a long momentum misleads.
  recipe: {muon_momentum: 0.6}
  race:
    entrants: 6
    shortlist: 16
    first_round: 0.05
    rule_made: false
    rule_share: 0.1
    prior: blocks
  par: {within_budget: true, stable: null, temperature: [2.0, 0.5], lr: 0.05, share: 0.3}
