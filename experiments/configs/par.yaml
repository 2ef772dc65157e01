# The search of "Pay Attention when Required", with the decoder, recipe and sizes of `modern`.
# The paper's own settings are in wt103-base.
preset: modern
search:
  method: par
  blocks: sfir
  widths: []
  nested: false
  mixer_first: true
  par: {temperature: [1.5, 0.7], frozen: 0.6, rule_share: 0.25}
