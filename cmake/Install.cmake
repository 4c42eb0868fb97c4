# What `cmake --install`, CPack and the wheel hold. Every path is relative, so an installed tree can be moved.

file(RELATIVE_PATH private_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/dtplan)
set_target_properties(dtplan PROPERTIES INSTALL_RPATH $ORIGIN/${private_libraries} INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS dtplan RUNTIME_DEPENDENCY_SET linked)
install(DIRECTORY schemas examples families hardware DESTINATION ${CMAKE_INSTALL_DATADIR}/dtplan)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES LICENSE README.md CHANGELOG.md CONTRIBUTING.md DESTINATION ${CMAKE_INSTALL_DOCDIR})

# A wheel or an archive goes to other machines, so it carries the shared libraries that not every Linux has.
install(RUNTIME_DEPENDENCY_SET linked
  PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|z|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so"
  LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/dtplan COMPONENT libraries EXCLUDE_FROM_ALL)
foreach(package libfmt-dev libspdlog-dev libsimdjson-dev libminizip-dev libmimalloc-dev rapidjson-dev libtomlplusplus-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses RENAME ${package}
    COMPONENT libraries EXCLUDE_FROM_ALL OPTIONAL)
endforeach()
set(CPACK_COMPONENTS_ALL runtime libraries)

# The planner's headers include those of fmt, spdlog and nlohmann_json, so its users must find the same ones.
set(is_all_installed ${MINIZIP_LIBRARY})
foreach(target fmt::fmt spdlog::spdlog nlohmann_json::nlohmann_json simdjson::simdjson)
  get_target_property(is_installed ${target} IMPORTED)
  if(NOT is_installed)
    set(is_all_installed OFF)
  endif()
endforeach()
if(is_all_installed)
  include(CMakePackageConfigHelpers)
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/dtplan)
  configure_package_config_file(cmake/dtplanConfig.cmake.in package/dtplanConfig.cmake
    INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_BINDIR CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
  write_basic_package_version_file(package/dtplanConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder} COMPONENT development)
  install(TARGETS dtplan_planner COMPONENT development)
  install(DIRECTORY planner DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/dtplan COMPONENT development
    FILES_MATCHING PATTERN *.h)
  list(APPEND CPACK_COMPONENTS_ALL development)
else()
  message(STATUS "Some libraries were fetched, so the planner will not be installed for find_package(dtplan)")
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME dtplan-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
  set(CPACK_STRIP_FILES ON)
  set(CPACK_ARCHIVE_COMPONENT_INSTALL ON)
  set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
  set(CPACK_COMPONENT_INCLUDE_TOPLEVEL_DIRECTORY ON)
  include(CPack)
endif()
