"""What all generated code is made with: a vector language, a compiler, threads and instruction sets."""
