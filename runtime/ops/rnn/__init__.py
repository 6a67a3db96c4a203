"""Recurrent layers: a stateless core (`spec`, `weights`, `core`), and the layers that wrap it."""
