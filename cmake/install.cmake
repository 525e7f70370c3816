# `cmake --install` and CPack: the program, with the libraries that did not come from the system.
# Those have a folder of their own, where no other program finds them.
set_target_properties(tessera PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/tessera")
install(TARGETS tessera RUNTIME_DEPENDENCY_SET libraries RUNTIME DESTINATION bin)
install(RUNTIME_DEPENDENCY_SET libraries
        PRE_EXCLUDE_REGEXES "^libamdhip64"  # ROCm goes with the machine's driver.
        POST_EXCLUDE_REGEXES "^(/usr)?/lib"
        LIBRARY DESTINATION lib/tessera)
install(FILES LICENSE DESTINATION share/doc/tessera)
if(EXISTS ${prefix_libraries}/../conda-meta)  # A system's prefix has those of all its programs.
  install(DIRECTORY ${prefix_libraries}/../share/licenses DESTINATION share/doc/tessera OPTIONAL)
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME
    tessera-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}-${TESSERA_BACKEND})
set(CPACK_STRIP_FILES ON)
include(CPack)
