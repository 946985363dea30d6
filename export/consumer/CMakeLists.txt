cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES CXX)

find_package(toolkit REQUIRED)
add_executable(app main.cpp)
target_link_libraries(app PRIVATE toolkit::host)
