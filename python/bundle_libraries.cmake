# Runs at installation. Copies the shared libraries that `built_module` and `built_programs` need
# into the package, under names of their own, so that the loader never takes them for another
# package's copies.
set(on_every_system "^(ld-linux.*|lib(c|dl|gcc_s|m|pthread|rt|stdc[+][+]|z))[.]so")
file(GET_RUNTIME_DEPENDENCIES MODULES ${built_module} EXECUTABLES ${built_programs}
     RESOLVED_DEPENDENCIES_VAR libraries PRE_EXCLUDE_REGEXES ${on_every_system})

set(package "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/fuseline")
file(MAKE_DIRECTORY ${package}/lib)

# One edit at a time: patchelf 0.14 corrupts a file when given several kinds.
function(patch file)
  execute_process(COMMAND ${patchelf} ${ARGN} ${file} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  # OpenMP keeps its name, to share one pool of threads with PyTorch. Two would spin for the cores.
  if(name MATCHES "^libgomp")
    file(COPY_FILE ${library} ${package}/lib/${name})
    continue()
  endif()
  string(REGEX REPLACE "^lib(.*)" "libfuseline-\\1" private_name ${name})
  set(copy ${package}/lib/${private_name})
  file(COPY_FILE ${library} ${copy})
  patch(${copy} --set-soname ${private_name})
  patch(${copy} --set-rpath $ORIGIN)
  list(APPEND copies ${copy})
  list(APPEND renames --replace-needed ${name} ${private_name})
endforeach()

cmake_path(GET built_module FILENAME module)
cmake_path(GET built_programs FILENAME programs)
foreach(file IN LISTS copies ITEMS ${package}/${module} ${package}/${programs})
  patch(${file} ${renames})
endforeach()
