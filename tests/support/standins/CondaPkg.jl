"Test-only stand-in. Like the real package, it loads Pkg, and with that Julia's OpenSSL."
module CondaPkg

using Pkg: Pkg

# PythonCall asks this only when nothing names a Python. The real package would then download one.
backend() = error("PythonCall was not told which Python to use")

end
