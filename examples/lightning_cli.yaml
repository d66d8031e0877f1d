model:
  batch_mover:
    keep: [lengths]
    dtype: {timestamps: null}
  prefetch_depth: 2
trainer:
  precision: bf16-true
  devices: 1
  max_epochs: 1
