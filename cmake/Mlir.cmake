find_package(MLIR REQUIRED CONFIG)
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

add_library(lfc_mlir INTERFACE)
target_include_directories(lfc_mlir SYSTEM INTERFACE ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_link_libraries(lfc_mlir INTERFACE MLIR LLVM)

# One precompiled header serves every file that includes MLIR; it cuts their build time by five.
add_library(lfc_precompiled OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
target_link_libraries(lfc_precompiled PRIVATE lfc_mlir)
target_precompile_headers(lfc_precompiled PRIVATE
  <llvm/ADT/TypeSwitch.h>
  <llvm/Support/FormatVariadic.h>
  <mlir/Dialect/Arith/IR/Arith.h>
  <mlir/Dialect/Func/IR/FuncOps.h>
  <mlir/Dialect/GPU/IR/GPUDialect.h>
  <mlir/Dialect/Math/IR/Math.h>
  <mlir/Dialect/MemRef/IR/MemRef.h>
  <mlir/Dialect/SCF/IR/SCF.h>
  <mlir/Dialect/Vector/IR/VectorOps.h>
  <mlir/IR/Builders.h>
  <mlir/IR/BuiltinOps.h>
  <mlir/IR/DialectImplementation.h>
  <mlir/IR/IRMapping.h>
  <mlir/Pass/Pass.h>
  <mlir/Pass/PassManager.h>)

function(lfc_use_mlir target)
  target_link_libraries(${target} PUBLIC lfc_mlir)
  target_precompile_headers(${target} REUSE_FROM lfc_precompiled)
endfunction()

# lfc_mlir_library(NAME FOLDER...)
function(lfc_mlir_library name)
  lfc_sources(sources ${ARGN})
  add_library(${name} STATIC ${sources})
  lfc_compile_by_folder(${name})
  lfc_use_mlir(${name})
endfunction()

# lfc_tablegen(FILE OUTPUT FLAGS...) generates OUTPUT from FILE; add_public_tablegen_target follows.
macro(lfc_tablegen source output)
  set(LLVM_TARGET_DEFINITIONS ${source})
  get_filename_component(folder ${CMAKE_CURRENT_BINARY_DIR}/${output} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  mlir_tablegen(${output} ${ARGN} -I${LLVM_INCLUDE_DIR} -I${PROJECT_SOURCE_DIR})
endmacro()

# NAME.h.inc and NAME.cpp.inc, from one of mlir-tblgen's pairs of generators.
macro(lfc_generate source name generator)
  lfc_tablegen(${source}.td ${name}.h.inc -gen-${generator}-decls ${ARGN})
  lfc_tablegen(${source}.td ${name}.cpp.inc -gen-${generator}-defs ${ARGN})
endmacro()
