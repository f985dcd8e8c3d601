"""The two body formats, JSON and safetensors.

`bodies` turns a request into checked arguments, and a result or an exception into a reply.
`json_reader` and `tensor_reader` parse one format each. A body is untrusted, so both bound what
they will allocate before they allocate it.
"""
