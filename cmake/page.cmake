# Builds the files of server/page into the program, each as a string literal that page.cpp includes.
function(tessera_page_file name)
  set(text "")
  foreach(source ${ARGN})
    file(READ ${source} part)
    string(APPEND text "${part}\n")
  endforeach()
  file(CONFIGURE OUTPUT page/${name}.inc CONTENT "R\"page(@text@)page\"" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
endfunction()

foreach(name index.html page.css page.js common.js images.js live.js markdown.js storage.js)
  tessera_page_file(${name} ${PROJECT_SOURCE_DIR}/server/page/${name})
endforeach()
set_source_files_properties(server/page/page.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR})

# The page's libraries, marked and CodeMirror, which scripts/setup.sh installs.
find_path(TESSERA_PAGE_LIBRARIES marked/lib/marked.js PATHS ${prefix_libraries}/../share/page
          NO_DEFAULT_PATH)
set(page_libraries "")
if(TESSERA_PAGE_LIBRARIES)
  set(page_libraries marked/lib/marked.js codemirror/addon/runmode/runmode-standalone.js
                     codemirror/addon/mode/simple.js codemirror/mode/meta.js)
  foreach(mode clike cmake css diff dockerfile go htmlmixed javascript jsx lua python ruby rust shell
               sql swift toml xml yaml)
    list(APPEND page_libraries codemirror/mode/${mode}/${mode}.js)
  endforeach()
  list(TRANSFORM page_libraries PREPEND ${TESSERA_PAGE_LIBRARIES}/)
else()
  message(WARNING "marked and CodeMirror were not found, so the page will show Markdown as plain text")
endif()
tessera_page_file(libraries.js ${page_libraries})
