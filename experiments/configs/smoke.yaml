# Runs in seconds and learns next to nothing: for checking that things work.
model: {d_model: 16}
train: {steps: 30, batch_size: 4, segment: 16, warmup: 3, compile: false}
eval: {max_tokens: 2048}
profile: {batch_size: 4, repeats: 5}
search: {slots: 6, judging_batches: 4}
