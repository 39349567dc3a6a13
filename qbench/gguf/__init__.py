"""Reading and writing GGUF files."""

from qbench.gguf._reader import GGUFFile, open_gguf
from qbench.gguf._writer import save_gguf

__all__ = ["GGUFFile", "open_gguf", "save_gguf"]
