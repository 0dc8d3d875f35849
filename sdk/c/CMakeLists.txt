cmake_minimum_required(VERSION 3.16)
project(aie VERSION 0.3.0 DESCRIPTION "The C client of inferd" LANGUAGES C)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)
pkg_search_module(MSGPACK REQUIRED IMPORTED_TARGET msgpack-c msgpack>=3.3)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_library(aie_objects OBJECT
  src/attach.c src/call.c src/client.c src/data.c src/decode.c src/encode.c src/error.c
  src/infer.c src/lifeline.c src/link.c src/loop.c src/message.c src/ops.c src/peer.c src/pool.c
  src/recovery.c src/scan.c src/session.c src/stream.c src/vision.c)
set_target_properties(aie_objects PROPERTIES
  C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(aie_objects PRIVATE _GNU_SOURCE _FILE_OFFSET_BITS=64)
target_compile_options(aie_objects PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wconversion)
target_include_directories(aie_objects PRIVATE include)
target_link_libraries(aie_objects PRIVATE PkgConfig::MSGPACK)

# With no fused multiply-add, every machine gives the same bits.
set_source_files_properties(src/ops.c PROPERTIES
  COMPILE_OPTIONS "-fopenmp-simd;-fno-fast-math;-ffp-contract=off;-fno-trapping-math")

add_library(aie SHARED $<TARGET_OBJECTS:aie_objects>)
add_library(aie_static STATIC $<TARGET_OBJECTS:aie_objects>)
set_target_properties(aie PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(aie_static PROPERTIES OUTPUT_NAME aie)
foreach(library aie aie_static)
  add_library(aie::${library} ALIAS ${library})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE $<BUILD_INTERFACE:PkgConfig::MSGPACK>)
endforeach()
target_link_libraries(aie_static INTERFACE "$<INSTALL_INTERFACE:${MSGPACK_LDFLAGS}>")

option(AIE_GSTREAMER "Build the GStreamer element, if GStreamer's headers are installed" ON)
if(AIE_GSTREAMER AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  add_subdirectory(gstreamer)
endif()

add_executable(aie_round_trip EXCLUDE_FROM_ALL bench/round_trip.c)
target_link_libraries(aie_round_trip PRIVATE aie)

configure_file(aie.pc.in aie.pc @ONLY)
write_basic_package_version_file(aieConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS aie aie_static EXPORT aie INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/aie.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(EXPORT aie NAMESPACE aie:: FILE aieConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/aie)
install(FILES ${PROJECT_BINARY_DIR}/aieConfigVersion.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/aie)
