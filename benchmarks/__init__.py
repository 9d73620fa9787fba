"""Measurements of this library, alone and beside other engines. Run them from the top of the checkout."""
