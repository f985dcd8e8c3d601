"Test-only stand-in: the functions that PythonCall adds methods to."
module Tables

function istable end
function columnaccess end
function columns end

end
