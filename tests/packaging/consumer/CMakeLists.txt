# SPDX-License-Identifier: MIT
cmake_minimum_required(VERSION 3.16)
project(consumer ${LANGUAGE})

find_package(libpinned 0.1 REQUIRED)
# A project and one of its dependencies may both ask.
find_package(libpinned REQUIRED)

set_source_files_properties(app.c PROPERTIES LANGUAGE ${LANGUAGE})
add_executable(shared app.c)
add_executable(static app.c)
target_link_libraries(shared PRIVATE libpinned::pinned)
target_link_libraries(static PRIVATE libpinned::pinned_static)
