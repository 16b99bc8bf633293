"""Pretrained networks from timm's files. Each family of architectures is one module, and one line in `loading`."""
