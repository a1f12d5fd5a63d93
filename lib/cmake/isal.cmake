# ISA-L computes parity. A build without it loads and verifies checkpoints that have some.
option(DSCHECKPOINT_ISAL "Use ISA-L, which computes parity" ON)
if(NOT DSCHECKPOINT_ISAL)
  message(STATUS "Building without ISA-L: parity can be verified, but not written or used")
  return()
endif()

find_path(isal_INCLUDE_DIR isa-l/erasure_code.h)
find_library(isal_LIBRARY NAMES isal isa-l)

if(NOT isal_INCLUDE_DIR OR NOT isal_LIBRARY)
  dscheckpoint_lacks("ISA-L, without which parity cannot be written or used" OPTION DSCHECKPOINT_ISAL
                     DEBIAN libisal-dev FEDORA isa-l-devel HOMEBREW isa-l)
  return()
endif()

list(APPEND DSCHECKPOINT_HEADER_DIRS ${isal_INCLUDE_DIR})
list(APPEND DSCHECKPOINT_LIBRARIES ${isal_LIBRARY})
add_compile_definitions(DSCHECKPOINT_HAS_ISAL)

# Debian has no static ISA-L, so a wheel carries the shared one. The module and the program each get
# a copy, because the way from one to the other differs between installations.
if(SKBUILD AND isal_LIBRARY MATCHES "\\.so[.0-9]*$")
  file(REAL_PATH ${isal_LIBRARY} isal_file)
  if(NOT isal_file MATCHES "/(libisal\\.so\\.[0-9]+)[.0-9]*$")
    message(FATAL_ERROR "The wheel cannot carry ${isal_file}: its name is not libisal.so.VERSION")
  endif()
  set(isal_soname ${CMAKE_MATCH_1})
  foreach(folder dscheckpoint ${SKBUILD_DATA_DIR}/lib/dscheckpoint)
    install(FILES ${isal_file} DESTINATION ${folder} RENAME ${isal_soname})
  endforeach()
endif()
