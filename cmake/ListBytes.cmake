# cmake -DINPUT=FILE -DOUTPUT=FILE -P ListBytes.cmake writes a file's bytes as a C++ string literal.
file(READ ${INPUT} bytes HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
file(WRITE ${OUTPUT} "\"${bytes}\"\n")
