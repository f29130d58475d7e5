"""All uses of the private names of torch, torchmetrics and Lightning, by library."""
