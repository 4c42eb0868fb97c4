cmake_minimum_required(VERSION 3.24)
project(step_time LANGUAGES CXX)

find_package(dtplan 0.1 REQUIRED)
add_executable(step_time step_time.cpp)
target_link_libraries(step_time PRIVATE dtplan::planner)
