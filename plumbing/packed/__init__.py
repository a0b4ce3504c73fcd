"""The packed engine: what stock.py computes, with no padding and with each shared prompt computed once."""
