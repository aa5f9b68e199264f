name: circlet
display_name: circlet
categories: [Image Processing]
contributions:
  commands:
    - id: circlet.restore
      title: Denoise, deblur or inpaint a layer
      python_name: circlet.napari.widget:RestoreWidget
  widgets:
    - command: circlet.restore
      display_name: Restore
