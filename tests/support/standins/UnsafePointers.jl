"Test-only stand-in: `p.field` points at a field, `p[]` loads, and `p[!]` loads a pointer as it is."
module UnsafePointers

struct UnsafePtr{T} <: Ref{T}
    address::Ptr{T}
    UnsafePtr{T}(address::Ptr) where {T} = new{T}(Ptr{T}(address))
end
UnsafePtr(address::Ptr{T}) where {T} = UnsafePtr{T}(address)

Base.pointer(p::UnsafePtr) = getfield(p, :address)
(::Type{Ptr{T}})(p::UnsafePtr) where {T} = Ptr{T}(pointer(p))
Base.convert(::Type{Ptr{T}}, p::UnsafePtr) where {T} = Ptr{T}(p)
Base.unsafe_convert(::Type{Ptr{T}}, p::UnsafePtr{T}) where {T} = pointer(p)
Base.:(==)(p::UnsafePtr, q::Ptr) = pointer(p) == q
Base.String(p::UnsafePtr) = unsafe_string(Ptr{UInt8}(p))

@inline function Base.getproperty(p::UnsafePtr{T}, name::Symbol) where {T}
    index = Base.fieldindex(T, name)
    return UnsafePtr{fieldtype(T, index)}(pointer(p) + fieldoffset(T, index))
end

wrap(value) = value
wrap(value::Ptr) = UnsafePtr(value)
wrap(value::Cstring) = UnsafePtr(Ptr{UInt8}(value))

Base.getindex(p::UnsafePtr, i::Integer = 1) = wrap(unsafe_load(pointer(p), i))
Base.getindex(p::UnsafePtr, ::typeof(!)) = unsafe_load(pointer(p))
Base.setindex!(p::UnsafePtr, value, i::Integer = 1) = unsafe_store!(pointer(p), value, i)

end
