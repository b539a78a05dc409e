# Apache Arrow and its Parquet reader from the `pyarrow` wheel, as the target Arrow::parquet. Neither needs Python.
set(MPLAN_ARROW_DIR "${MPLAN_TORCH_DIR}/../pyarrow" CACHE PATH "The folder that holds Arrow's include/ and libraries")

add_library(Arrow::parquet INTERFACE IMPORTED GLOBAL)
target_include_directories(Arrow::parquet INTERFACE "${MPLAN_ARROW_DIR}/include")
foreach(name IN ITEMS parquet arrow)
  # Wheels hold no link without the version.
  file(GLOB library "${MPLAN_ARROW_DIR}/lib${name}.so.*")
  if(NOT library)
    message(FATAL_ERROR "Apache Arrow was not found. Run scripts/build, or set MPLAN_ARROW_DIR to pyarrow's folder.")
  endif()
  target_link_libraries(Arrow::parquet INTERFACE ${library})
endforeach()

file(GLOB_RECURSE texts "${MPLAN_ARROW_DIR}-*.dist-info/LICENSE*" "${MPLAN_ARROW_DIR}-*.dist-info/NOTICE*")
install(FILES ${texts} DESTINATION "${MPLAN_LICENSE_DIR}/arrow" COMPONENT mdata)
