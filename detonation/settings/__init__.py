"""Reads and checks what the user chose. Nothing here runs in a step.

`options` is the base of every method, and `checks` judges single values. `text` reads a method's
text form, in which `names` finds classes and `user_files` loads them. `roles` reads a model.
"""
