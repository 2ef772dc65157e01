# ETC's recipe for `finetune --task wikihop` or `hotpotqa`. One row at a time, with activation
# checkpointing, a step on 4,096 tokens fits in 8 GB at BERT Base's size.
train: {batch_size: 32, accumulation: 32, activation_checkpointing: true, segment: 4096, lr: 4.0e-5}
finetune: {epochs: 9}
eval: {batch_size: 1}
