# The store for s3:// needs Expat, SHA-256 from sha.cmake, and libcurl's headers. libcurl itself is
# loaded on first use, by the name in DSCHECKPOINT_CURL_NAME.
option(DSCHECKPOINT_S3 "Serve s3:// URLs" ON)
if(NOT DSCHECKPOINT_S3)
  return()
endif()

find_path(curl_INCLUDE_DIR curl/curl.h)
find_path(expat_INCLUDE_DIR expat.h)
find_library(expat_LIBRARY expat)
function(dscheckpoint_find_curl) # the shared one, also for a wheel
  set(CMAKE_FIND_LIBRARY_SUFFIXES .so.4)
  find_library(curl_LIBRARY curl)
endfunction()
if(APPLE) # libcurl is a part of the system
  set(curl_LIBRARY libcurl.4.dylib)
elseif(WIN32) # the DLL is looked for beside the program or the module, on first use
  set(curl_LIBRARY libcurl.dll)
else()
  dscheckpoint_find_curl()
endif()
if(NOT curl_INCLUDE_DIR OR NOT curl_LIBRARY OR NOT expat_INCLUDE_DIR OR NOT expat_LIBRARY)
  dscheckpoint_lacks("libcurl or Expat, without which s3:// is refused" OPTION DSCHECKPOINT_S3
                     DEBIAN libcurl4-openssl-dev libexpat1-dev FEDORA libcurl-devel expat-devel
                     HOMEBREW curl expat)
  return()
endif()
if(NOT WIN32 AND NOT (DSCHECKPOINT_OPENSSL AND crypto_INCLUDE_DIR AND crypto_LIBRARY))
  dscheckpoint_lacks("OpenSSL, without which s3:// is refused" OPTION DSCHECKPOINT_S3
                     DEBIAN libssl-dev FEDORA openssl-devel HOMEBREW openssl@3)
  return()
endif()

set(DSCHECKPOINT_HAS_S3 ON)
if(APPLE)
  set(DSCHECKPOINT_CURL_NAME /usr/lib/libcurl.4.dylib)
elseif(WIN32)
  set(DSCHECKPOINT_CURL_NAME libcurl.dll)
elseif(SKBUILD)
  set(DSCHECKPOINT_CURL_NAME libdscheckpoint_curl.so)
else()
  set(DSCHECKPOINT_CURL_NAME libcurl.so.4)
endif()
add_compile_definitions(DSCHECKPOINT_HAS_S3)
list(APPEND DSCHECKPOINT_HEADER_DIRS ${curl_INCLUDE_DIR} ${expat_INCLUDE_DIR})
list(APPEND DSCHECKPOINT_LIBRARIES ${expat_LIBRARY})

# A wheel carries libcurl and all that it needs, TLS included, in the two places that isal.cmake
# explains. It loads them through an empty library, whose RPATH, unlike a RUNPATH, also serves the
# libraries that are found through it.
if(SKBUILD AND NOT APPLE AND NOT WIN32)
  file(CONFIGURE OUTPUT curl_loader.c CONTENT "int dscheckpoint_curl;\n")
  add_library(dscheckpoint_curl SHARED ${PROJECT_BINARY_DIR}/curl_loader.c)
  target_link_options(dscheckpoint_curl PRIVATE -Wl,--no-as-needed,--disable-new-dtags)
  target_link_libraries(dscheckpoint_curl PRIVATE ${curl_LIBRARY})
  install(TARGETS dscheckpoint_curl LIBRARY DESTINATION dscheckpoint)
  install(TARGETS dscheckpoint_curl LIBRARY DESTINATION ${SKBUILD_DATA_DIR}/lib/dscheckpoint)
  install(CODE "
    file(GET_RUNTIME_DEPENDENCIES LIBRARIES [[${curl_LIBRARY}]] RESOLVED_DEPENDENCIES_VAR needed
         PRE_EXCLUDE_REGEXES [[^(lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc[+][+])[.]so|ld-linux)]])
    foreach(library [[${curl_LIBRARY}]] \${needed})
      cmake_path(GET library FILENAME soname)
      file(REAL_PATH \${library} library)
      foreach(folder \${CMAKE_INSTALL_PREFIX}/dscheckpoint [[${SKBUILD_DATA_DIR}/lib/dscheckpoint]])
        file(INSTALL \${library} DESTINATION \${folder} RENAME \${soname})
      endforeach()
    endforeach()")
endif()
