"""Complete tasks, such as training a model or running MD, each behind one function.

They combine the lower layers of the package. A command only passes its flags to one of them.
"""
