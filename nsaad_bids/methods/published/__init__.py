"""The methods of Martins, Telea and Falcão (2019)."""
