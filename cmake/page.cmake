# Builds the files of server/page into the program, each as a string literal that page.cpp includes.
foreach(name index.html page.css page.js)
  set(source ${PROJECT_SOURCE_DIR}/server/page/${name})
  file(READ ${source} text)
  file(CONFIGURE OUTPUT page/${name}.inc CONTENT "R\"page(@text@)page\"" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
endforeach()
set_source_files_properties(server/page/page.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR})
