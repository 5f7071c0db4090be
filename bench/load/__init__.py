"""Whether Callboard stays up and stays fair under load: python -m bench.load --help"""
