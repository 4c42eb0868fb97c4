# Adds a source to `target` that holds the text of each file in families/.
function(dtplan_embed_families target)
  file(GLOB files CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../families/*.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(texts "")
  foreach(path IN LISTS files)
    file(READ ${path} text)
    string(APPEND texts "R\"family(${text})family\",\n")
  endforeach()
  set(source ${PROJECT_BINARY_DIR}/generated/shipped_families.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT "#include <string_view>\n#include <vector>\nnamespace dtplan::io {
std::vector<std::string_view> shipped_family_texts() { return {\n@texts@}; }\n}\n")
  target_sources(${target} PRIVATE ${source})
endfunction()
