"""trainlib beside the loops that people use now. Run: python -m benchmarks --help"""
