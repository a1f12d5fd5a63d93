# SHA-256 and SHA-1, to check the hashes that Hugging Face's cache records.
option(DSCHECKPOINT_OPENSSL "Use OpenSSL, which computes SHA-256" ON)
if(WIN32)
  list(APPEND DSCHECKPOINT_LIBRARIES bcrypt)
endif()
if(WIN32 OR NOT DSCHECKPOINT_OPENSSL)
  return()
endif()

find_path(crypto_INCLUDE_DIR openssl/sha.h)
# The static one comes first: these few functions need no shared library.
find_library(crypto_LIBRARY NAMES libcrypto.a crypto)
if(NOT crypto_INCLUDE_DIR OR NOT crypto_LIBRARY)
  dscheckpoint_lacks("OpenSSL, without which verify cannot check a recorded SHA-256"
                     OPTION DSCHECKPOINT_OPENSSL
                     DEBIAN libssl-dev FEDORA openssl-devel HOMEBREW openssl@3)
  return()
endif()

list(APPEND DSCHECKPOINT_HEADER_DIRS ${crypto_INCLUDE_DIR})
list(APPEND DSCHECKPOINT_LIBRARIES ${crypto_LIBRARY})
add_compile_definitions(DSCHECKPOINT_HAS_OPENSSL)
