# Puts the page's styles and scripts into page.html, and that into a source file.
set(page_folder ${CMAKE_CURRENT_LIST_DIR})
function(dtplan_read_page_files variable)
  set(whole "")
  foreach(name IN LISTS ARGN)
    file(READ ${page_folder}/${name} text)
    string(APPEND whole "${text}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_folder}/${name})
  endforeach()
  set(${variable} "${whole}" PARENT_SCOPE)
endfunction()

dtplan_read_page_files(page page.html)
dtplan_read_page_files(styles theme.css page.css)
dtplan_read_page_files(scripts
  elements.js data.js headline.js chart.js timeline.js schedule.js modules.js tables.js inspector.js search.js main.js)
string(REPLACE "{{styles}}" "${styles}" page "${page}")
string(REPLACE "{{scripts}}" "${scripts}" page "${page}")
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/report_page.cpp @ONLY CONTENT
  "#include <string_view>\nnamespace dtplan::app {\nstd::string_view page_template() { return R\"page(@page@)page\"; }\n}\n")
target_sources(dtplan_output PRIVATE ${PROJECT_BINARY_DIR}/generated/report_page.cpp)
set_source_files_properties(${PROJECT_BINARY_DIR}/generated/report_page.cpp PROPERTIES
  COMPILE_OPTIONS -Wno-overlength-strings)
