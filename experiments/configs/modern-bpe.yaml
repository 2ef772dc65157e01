# `modern` on subwords, with a context of a page. It is still sized for a CPU.
preset: modern
data: {tokenizer: bpe, max_vocabulary: 2048}
model: {d_model: 96, n_heads: 3}
train: {steps: 600, batch_size: 8, segment: 512}
eval: {batch_size: 8}
profile: {batch_size: 2}
search: {judging_batches: 4}
