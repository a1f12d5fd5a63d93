# Builds against an installed copy:
#   cmake --install build --prefix PREFIX
#   cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build-example && build-example/save_and_load my-checkpoint
cmake_minimum_required(VERSION 3.22)
project(dscheckpoint_example LANGUAGES CXX)

find_package(dscheckpoint 0.1 REQUIRED)

add_executable(save_and_load save_and_load.cpp)
target_link_libraries(save_and_load PRIVATE dscheckpoint::dscheckpoint)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE dscheckpoint::dscheckpoint)
