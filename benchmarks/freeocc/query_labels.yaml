# Queries for two real recordings, model-labelled from their images before any threshold was chosen.
#
# An instance is [frame, column, row, radius]: a pixel on it, and the distance in metres from that pixel's point within
# which an answer's position is right. `count` is the true number of instances, or its range, for the first of `nouns`;
# it is left out where the images do not settle it. Entries at even positions of each list are the tuning split.
hololens:
  objects:
    sofa: {instances: [[336, 305, 120, 1.1]], count: 1, nouns: [sofa, couch, settee], attributes: [beige sofa, two-seater sofa]}
    backpack: {instances: [[228, 249, 185, 0.35]], count: 1, nouns: [backpack, rucksack], attributes: [red backpack]}
    box: {instances: [[12, 305, 297, 0.5]], count: 1, nouns: [cardboard box, box, parcel], attributes: [brown box]}
    coffee machine: {instances: [[156, 394, 104, 0.55]], count: 1, nouns: [coffee machine, espresso machine, coffee maker]}
    door:
      instances: [[180, 265, 209, 1.1], [186, 217, 209, 1.1], [210, 209, 80, 1.3], [108, 434, 241, 1.5], [342, 24, 96, 1.2]]
      count: [4, 6]
      nouns: [door]
    poster: {instances: [[180, 434, 145, 0.7], [216, 313, 161, 0.7]], count: 2, nouns: [poster, picture]}
    plant:
      instances: [[342, 313, 112, 0.9], [30, 64, 80, 1.3], [114, 177, 129, 1.3], [294, 56, 177, 0.9], [306, 88, 209, 0.8]]
      count: [4, 5]
      nouns: [plant, potted plant, houseplant]
      attributes: [green plant, tall plant]
    table: {instances: [[84, 321, 150, 1.6], [258, 241, 169, 0.7]], count: 2, nouns: [table, dining table], attributes: [wooden table]}
    foosball table: {instances: [[300, 233, 137, 0.9]], count: 1, nouns: [foosball table, table football]}
    chair:
      instances: [[84, 321, 150, 2.2], [258, 241, 169, 1.4], [294, 80, 290, 0.6]]
      count: [12, 16]
      nouns: [chair, dining chair]
      attributes: [black chair, chair with metal legs]
    basket: {instances: [[90, 241, 129, 0.35], [96, 321, 169, 0.35]], count: 2, nouns: [fruit basket, basket, fruit, apples], attributes: [wicker basket]}
    crate: {instances: [[78, 362, 185, 0.45], [78, 112, 185, 0.45]], count: 2, nouns: [crate], attributes: [red crate, plastic crate]}
    plastic bag: {instances: [[78, 402, 129, 0.5]], count: 1, nouns: [plastic bag], attributes: [white plastic bag]}
    radiator:
      instances: [[60, 88, 88, 0.7], [78, 177, 104, 0.9], [312, 498, 281, 0.9], [300, 354, 56, 0.9]]
      count: [3, 4]
      nouns: [radiator, heater]
      attributes: [white radiator]
    microwave: {instances: [[144, 378, 169, 0.45]], count: 1, nouns: [microwave, microwave oven]}
    sink: {instances: [[162, 137, 64, 0.45]], count: 1, nouns: [sink, kitchen sink], attributes: [steel sink]}
    dishwasher: {instances: [[168, 345, 185, 0.55]], count: 1, nouns: [dishwasher]}
    cup: {instances: [[168, 442, 84, 0.2], [150, 482, 104, 0.3]], nouns: [cup, coffee cup], attributes: [white cup]}
    lamp: {instances: [[228, 426, 72, 0.9]], count: 1, nouns: [floor lamp, lamp]}
    bottle: {instances: [[150, 72, 233, 0.25], [150, 190, 273, 0.2], [48, 345, 185, 0.2]], nouns: [bottle]}
    faucet: {instances: [[138, 458, 302, 0.3]], count: 1, nouns: [faucet, tap]}
    cabinet:
      instances: [[0, 386, 209, 1.1], [144, 129, 96, 1.8], [174, 434, 193, 1.3], [162, 145, 209, 1.8]]
      nouns: [cabinet, cupboard, kitchen cabinet]
    window:
      instances: [[312, 442, 96, 1.3], [294, 329, 40, 1.3], [72, 32, 48, 1.3], [72, 289, 16, 1.3]]
      nouns: [window]
    countertop: {instances: [[162, 354, 104, 1.5]], count: 1, nouns: [countertop, kitchen counter]}
    drawer: {instances: [[162, 329, 217, 1.2]], nouns: [drawer]}
    qr code: {instances: [[180, 161, 137, 0.3], [102, 96, 20, 0.4], [222, 40, 120, 0.3], [288, 360, 30, 0.3]], nouns: [qr code]}
    cloth: {instances: [[168, 357, 61, 0.2], [60, 109, 48, 0.35]], nouns: [cleaning cloth], attributes: [blue cloth]}
    paper: {instances: [[90, 145, 161, 0.25], [180, 161, 137, 0.3], [162, 354, 25, 0.25]], nouns: [sheet of paper]}
    cable: {instances: [[198, 378, 180, 0.4]], nouns: [cables, power outlet]}
    round table: {instances: [[258, 241, 169, 0.7]], count: 1, attributes: [round table]}
    black door: {instances: [[180, 265, 209, 1.1], [186, 217, 209, 1.1]], count: 2, attributes: [black door]}
    white door: {instances: [[210, 209, 80, 1.3]], count: 1, attributes: [white door]}
  # Each query with the objects that answer it.
  functions:
    - [somewhere to sit, sofa, chair]
    - [something to drink from, cup, bottle]
    - [somewhere to take a nap, sofa]
    - [something to eat, basket]
    - [something to make coffee with, coffee machine]
    - [somewhere to wash my hands, sink, faucet]
    - [something to heat up my lunch, microwave]
    - [something to carry my books in, backpack, box, crate, plastic bag, basket]
    - [a place to have dinner, table]
    - [something that keeps the room warm, radiator]
    - [something that needs watering, plant]
    - [something to play a game on, foosball table]
    - [a way to leave the room, door]
    - [something that gives light, lamp, window]
  relations:
    - [backpack on the sofa, backpack]
    - [basket on the table, basket]
    - [table under the fruit basket, table]
    - [lamp near the sofa, lamp]
    - [sofa under the backpack, sofa]
    - [coffee machine on the countertop, coffee machine]
    - [plastic bag on the table, plastic bag]
    - [sofa near the plant, sofa]
    - [cup near the sink, cup]
    - [box near the poster, box]
  absent:
    [trash can, printer, keyboard, laptop, monitor, computer mouse, person, office chair, bookshelf, game controller,
     tripod, whiteboard, desk lamp, book, backpack on the table, sofa under the table, red sofa, yellow chair,
     plant on the sofa, something to type on]
rgbd_dataset_freiburg1_rpy:
  objects:
    monitor:
      instances: [[80, 302, 83, 0.4], [100, 227, 159, 0.35], [160, 605, 287, 0.5], [40, 197, 151, 0.6], [160, 400, 315, 0.5]]
      nouns: [monitor, computer screen]
      attributes: [black monitor]
    keyboard: {instances: [[80, 302, 280, 0.3]], count: 1, nouns: [keyboard, computer keyboard], attributes: [white keyboard]}
    cup: {instances: [[80, 151, 197, 0.15]], count: 1, nouns: [cup, mug]}
    mouse: {instances: [[80, 416, 245, 0.15]], count: 1, nouns: [computer mouse]}
    book: {instances: [[20, 113, 219, 0.2], [20, 129, 129, 0.25], [100, 310, 325, 0.25]], nouns: [book, textbook], attributes: [blue book]}
    telephone: {instances: [[20, 219, 174, 0.2]], count: 1, nouns: [telephone]}
    person: {instances: [[160, 310, 272, 0.6]], count: 1, nouns: [person, man]}
    chair: {instances: [[160, 113, 302, 0.55], [60, 287, 38, 0.6]], nouns: [office chair, chair]}
    controller: {instances: [[20, 48, 405, 0.15]], count: 1, nouns: [game controller]}
    paper: {instances: [[80, 83, 363, 0.4], [80, 522, 363, 0.3]], nouns: [paper, documents]}
    desk: {instances: [[80, 302, 408, 1.3], [40, 287, 181, 1.0]], nouns: [desk]}
    trash can: {instances: [[60, 124, 249, 0.35]], count: 1, nouns: [trash can, waste bin]}
    shelf: {instances: [[160, 83, 91, 0.9]], nouns: [shelf]}
    tripod: {instances: [[60, 189, 106, 0.8]], count: 1, nouns: [tripod]}
  functions:
    - [something to type on, keyboard]
    - [something to read, book, paper]
    - [something to call someone with, telephone]
    - [somewhere to throw away rubbish, trash can]
  relations:
    - [keyboard on the desk, keyboard]
    - [cup near the monitor, cup]
    - [mouse next to the keyboard, mouse]
    - [book on the desk, book]
  absent: [sofa, coffee machine, microwave, sink, dishwasher, foosball table, fruit basket, faucet]
# Absent from both recordings, and from the generated rooms unless it is one of their classes.
absent:
  [bed, toilet, bathtub, shower, washing machine, piano, guitar, bicycle, dog, cat, fireplace, stairs, ladder,
   fire extinguisher, umbrella, suitcase, teddy bear, ceiling fan, toaster, blender, frying pan, wine glass, pizza,
   cake, candle, wall clock, mirror, aquarium, treadmill, dumbbell, yoga mat, skateboard, basketball, tennis racket,
   vacuum cleaner, ironing board, broom, hair dryer, toothbrush, toilet paper, pillow, crib, stroller, wheelchair,
   sewing machine, drum, violin, globe, trophy, helmet, shoes, boots, hat, sunglasses, hammer, power drill, toolbox,
   watering can, christmas tree, chandelier, rocking chair, bunk bed, bar stool, hammock, laundry basket,
   vending machine, water cooler, photocopier, safe, projector, microscope, telescope, chess board, dartboard,
   pool table, car, motorcycle, traffic cone, shopping cart, elephant, horse, bird cage, pumpkin, watermelon,
   rice cooker, stove, kettle, waffle iron, bean bag, coat rack, night stand, statue, balloon, snowboard, tent,
   lawn mower, wheelbarrow, barbecue grill, record player, typewriter, first aid kit, mop, bucket, urinal,
   somewhere to take a bath, something to ride]
